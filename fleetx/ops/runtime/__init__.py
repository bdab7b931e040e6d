"""What the ops run on: the kernel library, its replay, and their ties to Paddle's autograd."""
