//! A plot of KL divergence against size, as SVG.

use qconv_format::{Manifest, Quality};

use super::text::xml;

const WIDTH: f64 = 720.0;
const LEFT: f64 = 76.0;
const RIGHT: f64 = WIDTH - 20.0;
const TOP: f64 = 20.0;
const LINE: f64 = 16.0;
/// Of a character in a monospace font of 12 pixels, rounded up.
const CHARACTER: f64 = 7.4;
const MARKER: f64 = 4.5;
const MAX_LABEL_CHARACTERS: usize = 36;
/// Below this, a model differs from its source only by the rounding of sums, and would squash the others' axis.
const LEAST_KLD: f64 = 1e-7;

/// One of the models in a comparison.
#[derive(Clone, Debug, PartialEq)]
pub struct Measured {
    pub name: String,
    pub bytes: u64,
    pub bits_per_weight: f64,
    pub quality: Option<Quality>,
}

impl Measured {
    /// With the quality that the manifest records.
    pub fn of(name: String, manifest: &Manifest) -> Self {
        let quality = manifest.quality.clone();
        Self { name, bytes: manifest.language_bytes(), bits_per_weight: manifest.bits_per_weight(), quality }
    }
}

/// KL divergence on a log axis against size, with a bar of one standard error each way. A model that has no place on
/// that axis is named below it. The plot brings its own background, since an image cannot see its page's theme.
pub fn kld_plot(models: &[Measured]) -> String {
    let points: Vec<_> = models.iter().filter_map(Point::of).collect();
    let absent: Vec<_> = models.iter().filter(|model| Point::of(model).is_none()).collect();
    let frame = Frame::around(&points);
    let notes_top = frame.bottom + 4.0 * LINE;
    let height = notes_top + LINE * absent.len() as f64;
    let mut lines = vec![
        format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 {WIDTH} {height}\" width=\"{WIDTH}\" \
             height=\"{height}\" role=\"img\" font-family=\"monospace\" font-size=\"12\" fill=\"#1f2328\">"
        ),
        "<title>KL divergence against size</title>".to_owned(),
        format!("<rect width=\"{WIDTH}\" height=\"{height}\" rx=\"6\" fill=\"#ffffff\"/>"),
    ];
    lines.extend(frame.axes());
    for (point, label) in points.iter().zip(frame.place_labels(&points)) {
        lines.extend(frame.draw(point, label));
    }
    for (row, model) in absent.into_iter().enumerate() {
        let why = match &model.quality {
            Some(quality) if quality.kld < LEAST_KLD => "the same as its source",
            _ => "not measured",
        };
        let note = format!("Not shown: {}, {why}", shortened(&model.name));
        lines.push(text(LEFT, notes_top + LINE * row as f64, "start", &note));
    }
    lines.join("\n") + "\n</svg>\n"
}

struct Point<'a> {
    model: &'a Measured,
    kld: f64,
    error: f64,
}

impl<'a> Point<'a> {
    fn of(model: &'a Measured) -> Option<Self> {
        let quality = model.quality.as_ref().filter(|quality| (LEAST_KLD..1e6).contains(&quality.kld))?;
        let error = quality.kld_error.filter(|error| (0.0..1e6).contains(error)).unwrap_or(0.0);
        Some(Self { model, kld: quality.kld, error })
    }

    /// A bar that reaches zero has no end on a log axis.
    fn low(&self) -> f64 {
        (self.kld - self.error).max(self.kld / 10.0)
    }

    fn high(&self) -> f64 {
        self.kld + self.error
    }
}

/// In pixels, around a centre.
#[derive(Clone, Copy)]
struct Area {
    x: f64,
    y: f64,
    width: f64,
    height: f64,
}

impl Area {
    fn overlaps(&self, other: &Self) -> bool {
        2.0 * (self.x - other.x).abs() < self.width + other.width
            && 2.0 * (self.y - other.y).abs() < self.height + other.height
    }

    /// Its nearest spot to a point.
    fn nearest(&self, x: f64, y: f64) -> (f64, f64) {
        let within = |value: f64, centre: f64, extent: f64| value.clamp(centre - extent / 2.0, centre + extent / 2.0);
        (within(x, self.x, self.width), within(y, self.y, self.height))
    }

    fn distance(&self, x: f64, y: f64) -> f64 {
        let (near_x, near_y) = self.nearest(x, y);
        (near_x - x).hypot(near_y - y)
    }
}

/// The ranges of the two axes, and where they are drawn.
struct Frame {
    unit: (&'static str, f64),
    /// In that unit.
    sizes: (f64, f64),
    /// As powers of ten.
    klds: (f64, f64),
    bottom: f64,
}

impl Frame {
    fn around(points: &[Point]) -> Self {
        let largest = points.iter().map(|point| point.model.bytes).max().unwrap_or(0);
        let (name, shift) =
            [("GiB", 30), ("MiB", 20)].into_iter().find(|(_, shift)| largest >> shift > 0).unwrap_or(("KiB", 10));
        let unit = (name, f64::from(1 << shift));
        let sizes = extremes(points.iter().map(|point| point.model.bytes as f64 / unit.1)).unwrap_or((1.0, 2.0));
        let klds = extremes(points.iter().flat_map(|point| [point.low().log10(), point.high().log10()]));
        let klds = klds.unwrap_or((-3.0, -1.0));
        let margin = (0.15 * (sizes.1 - sizes.0)).max(0.02 * sizes.1).max(0.01);
        // Two ticks are at most 0.4 apart, so this shows at least two.
        let headroom = (0.4 - (klds.1 - klds.0) / 2.0).max(0.15);
        Self {
            unit,
            sizes: ((sizes.0 - margin).max(0.0), sizes.1 + margin),
            klds: (klds.0 - headroom, klds.1 + headroom),
            bottom: TOP + LINE * (2 * points.len()).max(22) as f64,
        }
    }

    fn x(&self, size: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * (size - self.sizes.0) / (self.sizes.1 - self.sizes.0)
    }

    fn y(&self, kld: f64) -> f64 {
        self.bottom - (self.bottom - TOP) * (kld.log10() - self.klds.0) / (self.klds.1 - self.klds.0)
    }

    fn position(&self, point: &Point) -> (f64, f64) {
        (self.x(point.model.bytes as f64 / self.unit.1), self.y(point.kld))
    }

    fn axes(&self) -> Vec<String> {
        let grid = |from, to| line(from, to, "#e1e4e8");
        let mut lines = Vec::new();
        let spacing = (self.sizes.1 - self.sizes.0) / 8.0;
        let (step, decimals) = round_numbers(&[1, 2, 5]).find(|&(step, _)| step >= spacing).unwrap_or((spacing, 0));
        for multiple in (self.sizes.0 / step).ceil() as u64..=(self.sizes.1 / step) as u64 {
            let size = multiple as f64 * step;
            let x = self.x(size);
            lines.push(grid((x, TOP), (x, self.bottom)));
            lines.push(text(x, self.bottom + LINE, "middle", &format!("{size:.decimals$}")));
        }
        let digits: &[u8] = if self.klds.1 - self.klds.0 > 4.0 { &[1] } else { &[1, 2, 5] };
        for (kld, decimals) in round_numbers(digits) {
            let y = self.y(kld);
            if (TOP..=self.bottom).contains(&y) {
                let tick = if decimals > 4 { format!("{kld:.0e}") } else { format!("{kld:.decimals$}") };
                lines.extend([grid((LEFT, y), (RIGHT, y)), text(LEFT - 6.0, y, "end", &tick)]);
            }
        }
        let corner = (LEFT, self.bottom);
        lines.extend([(LEFT, TOP), (RIGHT, self.bottom)].map(|end| line(corner, end, "#59636e")));
        let size_title = format!("Size in {}", self.unit.0);
        lines.push(text((LEFT + RIGHT) / 2.0, self.bottom + 2.4 * LINE, "middle", &size_title));
        let kld_title = text(-(TOP + self.bottom) / 2.0, 14.0, "middle", "KL divergence in nats (lower is better)");
        lines.push(format!("<g transform=\"rotate(-90)\">{kld_title}</g>"));
        lines
    }

    /// Each label takes the nearest place that covers no other label, and then no point or bar.
    fn place_labels(&self, points: &[Point]) -> Vec<Area> {
        let mark = |point: &Point| {
            let (top, bottom) = (self.y(point.high()), self.y(point.low()));
            let width = 2.0 * MARKER + 2.0;
            Area { x: self.position(point).0, y: (top + bottom) / 2.0, width, height: bottom - top + width }
        };
        let marks: Vec<_> = points.iter().map(mark).collect();
        let mut labels: Vec<Area> = Vec::new();
        for point in points {
            let (x, y) = self.position(point);
            let width = text_width(&shortened(&point.model.name));
            let beside = width / 2.0 + 2.0 * MARKER;
            let columns = [x + beside, x - beside, x].map(|x| x.clamp(LEFT + width / 2.0, RIGHT - width / 2.0));
            let rows = ((self.bottom - TOP) / LINE) as i32;
            let rows = (-2 * rows..=2 * rows).map(|step| y + f64::from(step) * LINE / 2.0);
            let rows = rows.filter(|y| (TOP..=self.bottom - LINE / 2.0).contains(y));
            let places = rows.flat_map(|y| columns.map(|x| Area { x, y, width, height: LINE - 1.0 }));
            let cost = |place: &Area| {
                let covered = |areas: &[Area]| areas.iter().filter(|area| area.overlaps(place)).count();
                // Level with its point, a label is least likely to be taken for another's.
                (covered(&labels), covered(&marks), (place.distance(x, y) + (place.y - y).abs()).round() as u64)
            };
            labels.push(places.min_by_key(cost).expect("the frame has rows"));
        }
        labels
    }

    fn draw(&self, point: &Point, label: Area) -> Vec<String> {
        let colour = "#0b62c4";
        let (x, y) = self.position(point);
        let mut lines = Vec::new();
        if label.distance(x, y) > 3.0 * MARKER {
            lines.push(line((x, y), label.nearest(x, y), "#8c959f"));
        }
        if point.error > 0.0 {
            let ends = [point.low(), point.high()].map(|kld| self.y(kld));
            lines.push(line((x, ends[0]), (x, ends[1]), colour));
            lines.extend(ends.map(|end| line((x - MARKER, end), (x + MARKER, end), colour)));
        }
        let Measured { name, bits_per_weight, .. } = point.model;
        let title = xml(&format!("{name}: {:.5} at {bits_per_weight:.2} bits per weight", point.kld));
        lines.push(format!(
            "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\" fill=\"{colour}\"><title>{title}</title></circle>"
        ));
        lines.push(text(label.x, label.y, "middle", &shortened(name)));
        lines
    }
}

fn extremes(values: impl Iterator<Item = f64>) -> Option<(f64, f64)> {
    values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
}

/// These digits times each power of ten, rising, with the decimals that it takes to write them.
fn round_numbers(digits: &[u8]) -> impl Iterator<Item = (f64, usize)> {
    let times = |power: i32, digit: u8| (f64::from(digit) * 10_f64.powi(power), (-power).max(0) as usize);
    (-9..12).flat_map(move |power| digits.iter().map(move |&digit| times(power, digit)))
}

/// Paths and GGUF files differ at their ends.
fn shortened(name: &str) -> String {
    match name.chars().count() {
        count if count > MAX_LABEL_CHARACTERS => {
            ['…'].into_iter().chain(name.chars().skip(count + 1 - MAX_LABEL_CHARACTERS)).collect()
        }
        _ => name.to_owned(),
    }
}

/// Outside ASCII, a character may take two cells.
fn text_width(text: &str) -> f64 {
    text.chars().map(|character| if character.is_ascii() { CHARACTER } else { 2.0 * CHARACTER }).sum()
}

/// `y` is the middle of the line.
fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!("<text x=\"{x:.1}\" y=\"{:.1}\" text-anchor=\"{anchor}\">{}</text>", y + 4.0, xml(words))
}

fn line(from: (f64, f64), to: (f64, f64), colour: &str) -> String {
    format!("<path d=\"M{:.1} {:.1}L{:.1} {:.1}\" stroke=\"{colour}\"/>", from.0, from.1, to.0, to.1)
}
