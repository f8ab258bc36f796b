"""The gateway: front ends (rpc, http) over pipeline.py, which calls access, prompt, dispatch and response in turn."""
