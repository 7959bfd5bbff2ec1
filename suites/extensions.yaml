suite: extensions
description: Fitted cases for each op that an extension adds.
cases:
  - op: extensions
    fit: all
