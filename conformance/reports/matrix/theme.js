// The theme: the system's, unless the reader has chosen one.

const THEME_KEY = "quant-conformance.theme";
const systemDark = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : systemDark.matches);
const labelTheme = () => (byId("theme").textContent = isDark() ? "Light theme" : "Dark theme");

// A browser may deny storage, and the choice then lasts until the page is left.
function withStorage(action) {
  try {
    return action(localStorage);
  } catch {
    return null;
  }
}

byId("theme").addEventListener("click", () => {
  root.dataset.theme = isDark() ? "light" : "dark";
  withStorage((storage) => storage.setItem(THEME_KEY, root.dataset.theme));
  labelTheme();
});
systemDark.addEventListener("change", labelTheme);

root.dataset.theme = withStorage((storage) => storage.getItem(THEME_KEY)) ?? "";
labelTheme();
