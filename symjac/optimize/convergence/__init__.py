"""Whether a point is a minimum, and the searches that finish a run which has stopped near one."""
