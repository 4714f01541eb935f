"""The ranks of a job: how they find each other, and what their hosts say to each other."""
