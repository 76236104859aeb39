"""What any training needs, with no knowledge of MRI: settings, devices, the loop, the store, bundles and files."""
