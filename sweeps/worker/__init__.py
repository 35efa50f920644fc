"""The worker process: its fork server and its handles on trial processes."""
