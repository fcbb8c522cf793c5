"""An HTTP server with OpenAI's and llama.cpp's endpoints."""
