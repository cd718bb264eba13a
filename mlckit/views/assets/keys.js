// JupyterLab takes the arrow keys for itself, unless the focused element has this attribute.
window.mlckitKeys ??= (document.addEventListener("focusin", ({ target }) => {
  if (target.closest?.(".mk, .mk-widget")) target.dataset.lmSuppressShortcuts = "true";
}), true);
