//! A chart shows how many times its peer's work Tailrace did in a CPU second.

use std::cell::RefCell;
use std::path::Path;

const LEFT: f64 = 250.0;
const WIDTH: f64 = 500.0;
const TOP: usize = 56;
const LINE: usize = 26;

struct Bar {
    name: String,
    ratio: f64,
    target: f64,
}

#[derive(Default)]
pub struct Ratios(RefCell<Vec<Bar>>);

impl Ratios {
    pub fn add(&self, name: &str, ratio: f64, target: f64) {
        self.0.borrow_mut().push(Bar {
            name: name.into(),
            ratio,
            target,
        });
    }

    pub fn draw(&self, path: &Path) {
        let bars = self.0.borrow();
        let longest = bars.iter().map(|bar| bar.ratio.max(bar.target)).fold(1.0, f64::max);
        let x = |ratio: f64| (LEFT + ratio / longest * WIDTH).round();
        let (bottom, peer) = (TOP + bars.len() * LINE, x(1.0));
        let mut svg = format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 820 {0}' font-family='sans-serif' font-size='12'>
<rect width='820' height='{0}' fill='white'/>
<text x='{LEFT}' y='22' font-size='14'>Rows for each CPU second, as a multiple of the peer's</text>
<text x='{LEFT}' y='40' fill='#c2570c'>Each mark is a target.</text>\n",
            bottom + 30
        );
        for (Bar { name, ratio, target }, top) in bars.iter().zip((TOP..).step_by(LINE)) {
            let (text, end, mark) = (top + 13, x(*ratio), x(*target));
            svg += &format!(
                "<text x='{}' y='{text}' text-anchor='end'>{name}: {ratio:.1}</text><path d='M{LEFT} {top}H{end}v18H{LEFT}' fill='#0b6bcb'/>\
                 <path d='M{mark} {}v24' stroke='#c2570c' stroke-width='2'/>\n",
                LEFT - 8.0,
                top - 3
            );
        }
        svg += &format!(
            "<path d='M{peer} {}V{bottom}' stroke='#888888' stroke-dasharray='2 3'/>\
             <text x='{peer}' y='{}' text-anchor='middle'>the peer</text>\n</svg>\n",
            TOP - 4,
            bottom + 16
        );
        std::fs::write(path, svg).unwrap();
    }
}
