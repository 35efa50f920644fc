"""The lab's networks, each in one module with its search space, and the tasks that use them."""
