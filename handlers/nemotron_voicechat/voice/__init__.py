"""nemotron_voicechat's helpers: the checkpoint, the frame loop, and the protocol around it."""
