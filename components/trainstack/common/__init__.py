"""Small tools that every other package uses: errors, units, names, files, YAML, stored records and polling."""
