"""`kubectl omni tune`: how many streams one instance holds, and what to set because of that."""
