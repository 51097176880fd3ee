"""The user's sampler: all calls to it, and how its state is saved and restored. Nothing here knows about ranks.

| an attribute is changed by | a resume                                    | module            |
| -------------------------- | ------------------------------------------- | ----------------- |
| set_epoch                  | restores its value                          | set_epoch_changes |
| iteration                  | replays the earlier iterations              | replay            |
| the training loop          | requires state_dict, and raises without it  | replay            |
"""
