"""PEFT LoRA adapters. Only merge.py and tensors.py need numpy, so a gateway can open one."""
