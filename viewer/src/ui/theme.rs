//! Colours and type. The hues are Okabe and Ito's, which the common kinds of colour blindness keep
//! apart. Everywhere, blue is what the text needed and orange is where a draft was refused.

use eframe::egui::{self, Color32, FontId, Stroke, TextStyle, Theme, Ui, vec2};

pub(super) struct Palette {
    pub(super) background: Color32,
    pub(super) card: Color32,
    /// Empty cells, tracks and fields.
    pub(super) well: Color32,
    pub(super) line: Color32,
    pub(super) text: Color32,
    pub(super) weak: Color32,
    pub(super) blue: Color32,
    pub(super) orange: Color32,
    pub(super) green: Color32,
    pub(super) purple: Color32,
}

const fn rgb(hex: u32) -> Color32 {
    Color32::from_rgb((hex >> 16) as u8, (hex >> 8) as u8, hex as u8)
}

const DARK: Palette = Palette {
    background: rgb(0x0d1015),
    card: rgb(0x171b23),
    well: rgb(0x222833),
    line: rgb(0x343c4a),
    text: rgb(0xeef2f8),
    weak: rgb(0xa0abbc),
    blue: rgb(0x56b4e9),
    orange: rgb(0xf0a020),
    green: rgb(0x20b88c),
    purple: rgb(0xd88ab6),
};

const LIGHT: Palette = Palette {
    background: rgb(0xe9ecf1),
    card: rgb(0xffffff),
    well: rgb(0xeef1f5),
    line: rgb(0xcfd6e0),
    text: rgb(0x10161f),
    weak: rgb(0x4c5768),
    blue: rgb(0x0072b2),
    orange: rgb(0xd96a00),
    green: rgb(0x008a64),
    purple: rgb(0xb8558e),
};

impl Palette {
    pub(super) fn of(ui: &Ui) -> &'static Self {
        if ui.visuals().dark_mode { &DARK } else { &LIGHT }
    }

    /// A colour at some strength from 0 to 1, on a card.
    pub(super) fn tint(&self, colour: Color32, strength: f32) -> Color32 {
        self.card.lerp_to_gamma(colour, strength.clamp(0.0, 1.0))
    }
}

pub(super) fn small() -> FontId {
    FontId::proportional(11.5)
}

pub(super) fn code() -> FontId {
    FontId::monospace(13.0)
}

pub(super) fn install(context: &egui::Context) {
    for (theme, palette) in [(Theme::Dark, &DARK), (Theme::Light, &LIGHT)] {
        context.style_mut_of(theme, |style| {
            style.text_styles.extend([
                (TextStyle::Small, small()),
                (TextStyle::Body, FontId::proportional(13.5)),
                (TextStyle::Button, FontId::proportional(13.5)),
                (TextStyle::Heading, FontId::proportional(19.0)),
                (TextStyle::Monospace, code()),
            ]);
            style.spacing.item_spacing = vec2(8.0, 5.0);
            style.spacing.button_padding = vec2(8.0, 3.0);
            style.spacing.interact_size.y = 22.0;
            style.interaction.selectable_labels = false;
            style.interaction.tooltip_delay = 0.15;

            let visuals = &mut style.visuals;
            visuals.weak_text_color = Some(palette.weak);
            (visuals.panel_fill, visuals.window_fill) = (palette.background, palette.card);
            (visuals.extreme_bg_color, visuals.faint_bg_color) = (palette.well, palette.well);
            visuals.window_stroke = Stroke::new(1.0, palette.line);
            visuals.selection.bg_fill = palette.tint(palette.blue, 0.3);
            visuals.selection.stroke = Stroke::new(1.0, palette.text);
            let widgets = &mut visuals.widgets;
            widgets.noninteractive.bg_stroke.color = palette.line;
            let states = [
                (&mut widgets.noninteractive, palette.card),
                (&mut widgets.inactive, palette.well.lerp_to_gamma(palette.line, 0.55)),
                (&mut widgets.hovered, palette.line),
                (&mut widgets.active, palette.line),
                (&mut widgets.open, palette.line),
            ];
            for (state, fill) in states {
                (state.bg_fill, state.weak_bg_fill) = (fill, fill);
                state.fg_stroke.color = palette.text;
                state.corner_radius = 5.into();
            }
        });
    }
}
