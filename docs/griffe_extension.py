"""Leaves out of the reference the attributes that repeat an argument, and the code that sets the rest."""

import griffe


class HideRepeatedArguments(griffe.Extension):
    def on_class_members(self, *, cls, **_):
        for name, attribute in list(cls.members.items()):
            if (
                not attribute.is_alias
                and attribute.labels == {"instance-attribute"}
                and not attribute.docstring
            ):
                init = cls.members.get("__init__")
                if init is not None and name in init.parameters:
                    del cls.members[name]
                else:
                    attribute.value = None
