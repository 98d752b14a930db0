"""The steps of `common.transcriber`: cutting a sound into clips, and the models that hear one."""
