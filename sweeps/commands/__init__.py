"""The operations behind the commands and the public Python functions. They run in the driver."""
