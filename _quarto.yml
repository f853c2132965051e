project:
  type: website

format:
  html:
    theme:
      light: cosmo
      dark: darkly
    toc: true

website:
  search: true
  navbar:
    background: primary
  sidebar:
    style: floating
    collapse-level: 1
    contents: auto

metadata-files: [nbdev.yml]
