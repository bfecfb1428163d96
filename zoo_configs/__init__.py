"""Config files for RL Zoo. This folder is installed as ``sb3_kindle.zoo_configs``."""
