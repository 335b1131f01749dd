"""The PJRT plugin and its runtime: one shared object, which is also the module `_plugin`."""
