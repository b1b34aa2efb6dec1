"""Trains an amateur model that uses an expert's tokenizer."""
