"""The HTTP front end: OpenAI's routes, llama-server's, and the playground."""
