"""`handlerkit bake`: a stack, written as one model. What is under `child/` runs in a process of its own."""
