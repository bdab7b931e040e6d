from fleetx.distributed.parameters.weights import normal_values

__all__ = ["normal_values"]
