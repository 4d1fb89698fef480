"""From tasks to samples: the stream, the ways to play an episode, and credit."""
