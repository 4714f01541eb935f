"""Speech to speech: a Whisper adapter for the questions, and a codec's tokens for the answers."""
