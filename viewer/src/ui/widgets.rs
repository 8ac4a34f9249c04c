//! The small parts that the panels share.

use eframe::egui::{
    Align, Color32, Frame, Label, Layout, Rect, Response, RichText, Role, Sense, Ui, UiBuilder,
    WidgetInfo, vec2,
};

use super::theme::Palette;

pub(super) fn card_frame(ui: &Ui) -> Frame {
    Frame::new().fill(Palette::of(ui).card).corner_radius(8).inner_margin(10)
}

/// Fills the available space, and no more.
pub(super) fn card(ui: &mut Ui, contents: impl FnOnce(&mut Ui)) {
    card_frame(ui).show(ui, |ui| {
        let rect = ui.available_rect_before_wrap();
        contents(&mut region(ui, rect));
        ui.advance_cursor_after_rect(rect);
    });
}

/// A place for widgets that cannot make their parent grow.
fn region(ui: &mut Ui, rect: Rect) -> Ui {
    let mut child = ui.new_child(UiBuilder::new().max_rect(rect));
    child.shrink_clip_rect(rect.expand(4.0));
    child
}

/// Cuts the space into an upper share and the rest.
pub(super) fn split(ui: &mut Ui, share: f32) -> [Ui; 2] {
    let (upper, lower) = ui.available_rect_before_wrap().split_top_bottom_at_fraction(share);
    [region(ui, upper.with_max_y(upper.bottom() - 10.0)), region(ui, lower)]
}

/// Whether the window is as narrow as a phone's or an upright tablet's.
pub(super) fn is_narrow(ui: &Ui) -> bool {
    ui.ctx().content_rect().width() < 900.0
}

/// Cuts the space into equal columns, with a gutter between them; or into rows, on a phone.
pub(super) fn side_by_side<const N: usize>(ui: &mut Ui) -> [Ui; N] {
    const GUTTER: f32 = 28.0;
    let all = ui.available_rect_before_wrap();
    if all.width() < 420.0 {
        let pitch = (all.height() + 6.0) / N as f32;
        return std::array::from_fn(|index| {
            let top = all.top() + index as f32 * pitch;
            region(ui, Rect::from_x_y_ranges(all.x_range(), top..=top + pitch - 6.0))
        });
    }
    let pitch = (all.width() + GUTTER) / N as f32;
    std::array::from_fn(|index| {
        let left = all.left() + index as f32 * pitch;
        region(ui, Rect::from_x_y_ranges(left..=left + pitch - GUTTER, all.y_range()))
    })
}

/// Says why a space is empty.
pub(super) fn notice(ui: &mut Ui, text: &str) {
    ui.centered_and_justified(|ui| ui.add(Label::new(RichText::new(text).weak()).wrap()));
}

/// A chart's name, explained on hover, with `extras` laid out from the right.
pub(super) fn title(ui: &mut Ui, name: &str, help: &str, extras: impl FnOnce(&mut Ui)) {
    ui.horizontal(|ui| {
        ui.label(name).on_hover_text(help);
        ui.with_layout(Layout::right_to_left(Align::Center), extras);
    });
}

/// An entry of a legend, in a row that runs either way.
pub(super) fn swatch(ui: &mut Ui, colour: Color32, name: &str) -> Response {
    let palette = Palette::of(ui);
    let text = ui.painter().layout_no_wrap(name.to_owned(), super::theme::small(), palette.weak);
    let (rect, response) = ui.allocate_exact_size(text.size() + vec2(16.0, 0.0), Sense::hover());
    let square = Rect::from_center_size(rect.left_center() + vec2(5.0, 0.0), vec2(10.0, 10.0));
    ui.painter().rect_filled(square, 2, colour);
    ui.painter().galley(rect.min + vec2(14.0, 0.0), text, palette.weak);
    describe(&response, Role::Label, || name.to_owned());
    response
}

pub(super) fn caption(ui: &mut Ui, text: impl Into<String>) -> Response {
    ui.add(Label::new(RichText::new(text).small().weak()).truncate())
}

/// Names something that was painted, for screen readers and for the tests.
pub(super) fn describe(response: &Response, role: Role, name: impl Fn() -> String) {
    response.widget_info(|| WidgetInfo::labeled(role, true, name()));
}
