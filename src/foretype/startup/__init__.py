"""What a process needs before its first request: settings, sockets, devices and its event loop."""
