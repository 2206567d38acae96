"""The hunter: `generator` makes programs, `shrinker` cuts failures down, `causes` groups them."""
