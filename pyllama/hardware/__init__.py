"""What the machine has, and the plan of threads and memory that follows from it."""
