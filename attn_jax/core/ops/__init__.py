"""The arithmetic under the model, with its fast paths and all that it must know of devices."""
