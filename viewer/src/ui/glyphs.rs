//! Laguna's special tokens are written with U+3008 and U+3009, which only CJK fonts have. They are
//! two strokes each, so they are drawn here.

use eframe::egui::{
    self, Color32, ColorImage, FontDefinitions, FontFamily, FontPriority, GlyphBitmap,
    GlyphRasterizer, GlyphRasterizerRequest, RasterizedGlyph, vec2,
};

/// In ems. The width is that of the monospaced font's characters.
const WIDTH: f32 = 0.602;
const ASCENT: f32 = 0.82;
const HEIGHT: f32 = 1.0;

pub(super) fn install(context: &egui::Context) {
    // The monospaced font has the arrows that the other lacks.
    let mut fonts = FontDefinitions::default();
    let monospaced = fonts.families[&FontFamily::Monospace][0].clone();
    fonts.families.entry(FontFamily::Proportional).or_default().push(monospaced);
    context.set_fonts(fonts);
    let brackets = GlyphRasterizer::new("laguna_viewer::brackets", bracket);
    context.add_glyph_rasterizer(brackets.with_priority(FontPriority::Highest));
}

fn bracket(request: &GlyphRasterizerRequest<'_>) -> Option<RasterizedGlyph> {
    let direction = match request.cluster {
        "\u{3008}" => 1.0,
        "\u{3009}" => -1.0,
        _ => return None,
    };
    let em = request.font_size_px;
    let size = [WIDTH, HEIGHT].map(|ems| (ems * em).ceil() as usize);
    let centre = vec2(size[0] as f32, size[1] as f32) / 2.0;
    // The lower stroke, from the tip. The upper one is its mirror image.
    let (tip, stroke) = (vec2(-0.14, 0.0) * em, vec2(0.28, 0.45) * em);
    let pixel = |index: usize| {
        let point = vec2((index % size[0]) as f32 + 0.5, (index / size[0]) as f32 + 0.5) - centre;
        let point = vec2(point.x * direction, point.y.abs()) - tip;
        let along = (point.dot(stroke) / stroke.length_sq()).clamp(0.0, 1.0);
        let coverage = 0.045 * em + 0.5 - (point - stroke * along).length();
        Color32::from_white_alpha((coverage.clamp(0.0, 1.0) * 255.0) as u8)
    };
    let image = ColorImage::new(size, (0..size[0] * size[1]).map(pixel).collect());
    let bitmap =
        GlyphBitmap { image, offset_px: vec2(0.0, -(ASCENT * em).round()), is_color: false };
    Some(RasterizedGlyph { bitmap, advance_px: WIDTH * em })
}
