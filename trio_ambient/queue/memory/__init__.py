"""The default queue, which lasts as long as one ``AmbientAgent.run``."""
