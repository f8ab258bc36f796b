"""What the services say to each other and to their clients, as a request passes between them."""
