from fleetx.optim.optimizer import LossScaler

__all__ = ["LossScaler"]
