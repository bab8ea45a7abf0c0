"""Models: one small protocol, and its implementations on the OpenAI SDK."""
