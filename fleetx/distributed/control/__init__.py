"""The control plane: how ranks meet, agree, notice a stall and fail together, without Paddle."""
