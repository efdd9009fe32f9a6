"""Attribution of a metric to latents, and attribution graphs over transcoders."""
