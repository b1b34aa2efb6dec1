"""OpenAI's protocol: request bodies, and serializers for the outputs of `AsyncLLM`."""
