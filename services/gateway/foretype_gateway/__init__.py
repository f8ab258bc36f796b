"""The gateway: gRPC and HTTP front ends over one request path."""
