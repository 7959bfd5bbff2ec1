"""From suites and claims to cases, their gate and their inputs."""
