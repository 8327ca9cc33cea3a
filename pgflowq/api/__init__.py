"""The classes that users write against: `App`, `Flow`, `Task` and `Workflow`."""
