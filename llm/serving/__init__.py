"""Serving: an OpenAI-compatible server over the generation engine, with a page to chat on."""
