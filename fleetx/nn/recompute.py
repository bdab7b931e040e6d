from fleetx.nn.layer import recomputed

__all__ = ["recomputed"]
