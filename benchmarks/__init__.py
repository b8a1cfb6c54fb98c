from absl import logging

logging.set_verbosity(logging.WARNING)  # under `app.run`, Orbax would narrate every checkpoint
