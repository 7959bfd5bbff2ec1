collect_ignore = ["user"]  # a user's own files, whose suite the plugin would run
