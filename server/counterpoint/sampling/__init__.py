"""The reference implementation of contrastive sampling, as pure, device-independent functions."""
