"""The native backend: LLVM IR, compiled just in time."""
