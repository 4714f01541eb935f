"""Speed measurements. They are not tests: nothing here passes or fails."""
