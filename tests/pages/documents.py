"""Made-up pages: dark bars for lines of text, in one column."""

from pathlib import Path

import numpy as np

from tests.runs import save

SPEC = "model.spec=[1,96,0,3 Cr5,5,8,2,2 Gn2 Cr3,3,16,2,2 Gn2 Lbx4 Lby4 Cr3,3,8]"
PAGE = """<?xml version="1.0" encoding="UTF-8"?>
<PcGts xmlns="http://schema.primaresearch.org/PAGE/gts/pagecontent/2013-07-15">
<Page imageFilename="{image}" imageWidth="{width}" imageHeight="192">
<TextRegion id="r" custom="structure {{type:marginé;}}"><Coords points="{outline}"/>
{lines}
</TextRegion>
</Page></PcGts>"""
ALTO = """<?xml version="1.0" encoding="UTF-8"?>
<alto xmlns="http://www.loc.gov/standards/alto/ns-v4#">
<Description><sourceImageInformation><fileName>{image}</fileName></sourceImageInformation></Description>
<Tags><OtherTag ID="t" LABEL="marginé"/></Tags>
<Layout><Page WIDTH="{width}" HEIGHT="192"><PrintSpace>
<TextBlock ID="r" TAGREFS="t"><Shape><Polygon POINTS="{outline}"/></Shape>
{lines}
</TextBlock>
</PrintSpace></Page></Layout></alto>"""
LINES = {
    PAGE: '<TextLine id="l"><Baseline points="{}"/></TextLine>',
    ALTO: '<TextLine BASELINE="{}"/>',
}


def baselines(number):
    rng, width = np.random.default_rng(number), 128 + 8 * (number % 3)
    levels = 40 + 40 * np.arange(4) + rng.integers(-8, 8)
    return width, [
        [(int(rng.integers(16, 30)), y), (width - int(rng.integers(16, 40)), y)] for y in levels
    ]


def make_pages(count=4, template=PAGE, root="pages"):
    for number in range(count):
        (width, lines), image = baselines(number), f"p{number}.png"
        pixels = np.full((192, width, 3), 230, np.uint8)
        for (left, y), (right, _) in lines:
            pixels[y - 12 : y, left:right] = 40
        save(Path(root) / image, pixels)
        text = "\n".join(
            LINES[template].format(" ".join(f"{x},{y}" for x, y in line)) for line in lines
        )
        outline = f"8,12 {width - 8},12 {width - 8},180 8,180"
        content = template.format(image=image, width=width, outline=outline, lines=text)
        (Path(root) / f"p{number}.xml").write_text(content, encoding="utf-8")
    return Path(root)
