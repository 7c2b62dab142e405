"""Step rules, one per module. `protocol` defines their interface."""
