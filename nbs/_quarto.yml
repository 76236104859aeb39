project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      sidebar-width: 210px
      body-width: 1000px
      margin-width: 150px
      gutter-width: 1em

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
    contents:
      - index.ipynb
      - section: The method
        contents: "/[01]*.ipynb" # without the slash, it would match in every folder
      - section: RSA+
        contents: plus/*.ipynb
      - section: How to
        contents:
          - howto/own_scans.ipynb
          - howto/own_segmenter.ipynb
          - howto/own_method.ipynb
      - api.ipynb
      - section: The baselines
        contents: baselines/*.ipynb
      - section: The paper's results
        contents: paper/*.ipynb
      - section: What papermill runs
        contents: experiments/*.ipynb
      - section: Data
        contents: data/*.ipynb
      - section: DICOM
        contents: data/dicom/*.ipynb
      - section: Other toolkits
        contents: external/*.ipynb
      - section: Reports
        contents: report/*.ipynb
      - section: The commands
        contents: verbs/*.ipynb
      - section: Foundations
        contents: core/*.ipynb

metadata-files: [nbdev.yml]
